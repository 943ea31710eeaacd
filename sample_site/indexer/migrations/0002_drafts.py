from django.db import migrations, models

HELP = "Until its run is approved, a page is a draft."


class Migration(migrations.Migration):
    dependencies = [("indexer", "0001_initial")]

    operations = [
        migrations.RemoveConstraint("page", "indexer_page_url"),
        # The pages that are there already count as published.
        migrations.AddField("page", "is_published", models.BooleanField(default=True, help_text=HELP)),
        migrations.AlterField("page", "is_published", models.BooleanField(default=False, help_text=HELP)),
        migrations.AlterField("page", "run_id", models.BigIntegerField(help_text="The run that read it.")),
        migrations.AddConstraint("page", models.UniqueConstraint(fields=("run_id", "url"), name="indexer_page_url")),
    ]
