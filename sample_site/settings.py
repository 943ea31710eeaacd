"""Settings for trying django_queuety on your own machine. Not for deployment."""

import os
from pathlib import Path
from urllib.parse import quote

import dj_database_url

from sample_site import web_settings

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = "django-insecure-sample-site"
DEBUG = True
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "sample_site.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
MIDDLEWARE = web_settings.MIDDLEWARE
TEMPLATES = web_settings.TEMPLATES

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "admin_extra_buttons",
    "django_queuety",
    "sample_site.indexer",
]

_LOCAL_FILE = f"sqlite:///{quote(str(BASE_DIR / 'db.sqlite3'))}"
DATABASES = {"default": dj_database_url.parse(os.environ.get("DATABASE_URL") or _LOCAL_FILE)}
if DATABASES["default"]["ENGINE"] == "django.db.backends.sqlite3":
    # The engine needs none of this. It is for the sample's own handlers, which write from many threads at once.
    DATABASES["default"]["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 30,
    }
