"""A Django project in one file: a view and tasks, which query a database after using Warrener."""

import os
from pathlib import Path

from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

from warrener.celery import Once

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "database"}},
    ROOT_URLCONF=__name__,
    SECRET_KEY="test",
)
application = get_wsgi_application()

app = Celery("project", broker=os.environ["WARRENER_AMQP_URL"])
app.conf.update(task_default_queue=os.environ["WARRENER_NAMESPACE"], control_queue_exclusive=True)


def query(name):
    with connection.cursor() as cursor:
        return cursor.execute("select %s", [name]).fetchone()[0]


@app.task
def plain(name):
    with Path("runs").open("a") as runs:
        print(query(name), file=runs)


@app.task(base=Once, fresh_for="1h", lane="mail")
def mail(name):
    plain.delay(query(name))


def view(_request, name):
    with transaction.atomic():
        mail.delay_on_commit(name)
        mail.apply_async_on_commit([f"{name}-also"])
        transaction.set_rollback(name == "undone")
    return HttpResponse(query(name))


urlpatterns = [path("<name>", view)]
