from django.db import models


class Site(models.Model):
    source = models.TextField(unique=True, help_text="A folder, or the URL of a sitemap.")
    page_count = models.IntegerField(default=0)
    word_count = models.BigIntegerField(default=0)
    published_at = models.DateTimeField(null=True, blank=True)

    def __str__(self) -> str:
        return self.source


class Page(models.Model):
    site = models.ForeignKey(Site, models.CASCADE, related_name="pages")
    url = models.TextField()
    title = models.TextField()
    text = models.TextField(blank=True)
    word_count = models.IntegerField()
    run_id = models.BigIntegerField(help_text="The run that read it.")
    is_published = models.BooleanField(default=False, help_text="Until its run is approved, a page is a draft.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run_id", "url"], name="indexer_page_url")]

    def __str__(self) -> str:
        return self.title
