"""The application set as files, for other programs."""

from dataclasses import replace
from functools import partial

from coffea_abcdnn.hemispheres import write_events
from coffea_abcdnn.hemispheres.mixer import Mixer
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import Mapper
from coffea_abcdnn.methods.mixing.scheme import APPLICATION, Scheme
from coffea_abcdnn.methods.mixing.secrecy import Secret

__all__ = ["write_application_set"]


def write_application_set(scheme: Scheme, target: str, secret: Secret | None, map: Mapper) -> list[str]:
    """Mix the published application set, and let the workers write it with its jets.

    Args:
        scheme: The recipients and the library.
        target: The files' URL, with {} for their number.
        secret: While blind, what thins and disguises the data's events.
        map: Runs the tasks.

    Returns:
        The files' URLs.
    """
    tasks = [(batch, target.replace("{}", f"{at:05d}")) for at, batch in enumerate(scheme.recipients.batches())]
    return list(map(partial(_write, replace(scheme, recipients=Sharded(())), secret), tasks, "Writing mixed events"))


def _write(scheme: Scheme, secret: Secret | None, task: tuple[Sharded, str]) -> str:
    assert scheme.library is not None
    recipients, url = task[0].load(), task[1]
    if secret and scheme.data_receive:
        recipients = secret.thinned(recipients, "files")[1]
    mixer = Mixer(recipients, scheme.library.library, int(APPLICATION.max()), boost=scheme.boost)
    events = mixer.every(APPLICATION).events
    if secret:
        events = secret.disguised(events, recipients=scheme.data_receive, donors=scheme.data_donate)
    write_events(url, events)
    return url
