"""`celery free`, which Celery finds by an entry point."""

import click

from .._errors import Error
from . import _connection, _purges
from ._once import Once


@click.command()
@click.argument("names", nargs=-1, metavar="[TASK]...")
@click.pass_context
def free(context: click.Context, /, names: tuple[str, ...], **_preload_options: object) -> None:
    """Let purged tasks be sent again. Default: all whose base is Warrener's Once.

    No task that is in one of Celery's queues now will keep its twins out.
    """
    app = context.obj.app
    app.loader.import_default_modules()
    known = sorted(name for name, task in app.tasks.items() if isinstance(task, Once))
    if not known:
        raise click.UsageError("the app has no task whose base is Once; name yours with -A")
    for name in set(names).difference(known):
        raise click.UsageError(f"`{name}` is not a Once task; the app has {', '.join(known)}")
    try:
        with _connection.client(app) as client:
            for name in names or known:
                _purges.mark_task(client, name)
                click.echo(f"Freed the works of {name}.")
    except Error as error:
        raise click.ClickException(str(error)) from None
