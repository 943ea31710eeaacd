import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Site",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("source", models.TextField(help_text="A folder, or the URL of a sitemap.", unique=True)),
                ("page_count", models.IntegerField(default=0)),
                ("word_count", models.BigIntegerField(default=0)),
                ("published_at", models.DateTimeField(blank=True, null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Page",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("url", models.TextField()),
                ("title", models.TextField()),
                ("text", models.TextField(blank=True)),
                ("word_count", models.IntegerField()),
                ("run_id", models.BigIntegerField(help_text="The run that last indexed it.")),
                (
                    "site",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="pages", to="indexer.site"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("site", "url"), name="indexer_page_url")],
            },
        ),
    ]
