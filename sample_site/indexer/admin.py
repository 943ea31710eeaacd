from django.contrib import admin

from sample_site.indexer.models import Page, Site


@admin.register(Site)
class SiteAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ("source", "page_count", "word_count", "published_at")


@admin.register(Page)
class PageAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ("title", "url", "word_count", "is_published")
    list_filter = ("is_published", "site")
    search_fields = ("title", "text")
