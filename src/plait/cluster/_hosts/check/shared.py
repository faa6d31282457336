"""A file written to the shared folder on each host is read on every other."""

import posixpath
import secrets
from collections.abc import Iterator

from plait.cluster._hosts.check.finding import (
    Finding,
    Mend,
    command,
    edit_cluster_file,
    listed,
    most_common,
    run_setup,
)
from plait.cluster._hosts.file import Cluster
from plait.cluster._hosts.remote import folders
from plait.cluster._hosts.session import HostError, Sessions

_SECONDS_TO_APPEAR = 2.0
SECONDS_TO_ANSWER = 15


def check_shared(sessions: Sessions) -> Iterator[Finding]:
    cluster, folder = sessions.cluster, sessions.cluster.shared
    if folder is None:
        cause = 'the file names no shared folder; add a line such as shared = "/srv/plait"'
        for host in sessions:
            yield Finding("shared", host, "warning", "none", cause, edit_cluster_file(cluster))
        return
    stem = posixpath.join(folder, f".plait-check-{secrets.token_hex(8)}")
    probes = {host: f"{stem}-{number}" for number, host in enumerate(sessions)}
    writers, unwritten = sessions.each(
        lambda host: sessions[host].call(
            folders.write_probe, probes[host], seconds=SECONDS_TO_ANSWER
        )
    )
    paths = [probes[host] for host in writers]
    unread, errors = sessions.each(
        lambda host: sessions[host].call(folders.unreadable_probes, paths, _SECONDS_TO_APPEAR),
        writers,
    )
    for host, error in (unwritten | errors).items():
        yield unusable(cluster, host, error)
    unseen = {host: tuple(it for it in writers if probes[it] in unread[host]) for host in unread}
    if not unseen:
        return
    # Hosts that see the same files have the same folder. Only those outside the largest group fail.
    _, by_most = most_common(unseen)
    for host, others in unseen.items():
        if others == by_most and not any(unseen.get(other) == by_most for other in others):
            yield Finding("shared", host, "ok", folder)
        else:
            cause = f"it cannot read what {listed(others)} wrote to {folder}"
            if not others:
                cause = f"what it writes to {folder} is not read by every other host"
            yield Finding("shared", host, "failed", "not shared", cause, run_setup(cluster))


def unusable(cluster: Cluster, host: str, error: HostError) -> Finding:
    reason = str(error).partition("] ")[2].partition(": ")[0] or str(error)
    cause, mend = f"cannot write to {cluster.shared}: {reason}", run_setup(cluster)
    if any(sign in reason for sign in ("no answer", "not connected", "Stale", "Input/output")):
        cause += ". A new NFS server needs 90 s; after that, take the dead mount off and run setup"
        mend = command("sudo", "umount", "--lazy", cluster.shared, on=host)
    elif "Permission denied" in reason:
        mend = Mend(f'sudo chown "$USER" {command(cluster.shared).command}', host)
    elif "No such file" not in reason:
        mend = command("df", "-h", cluster.shared, on=host)
    return Finding("shared", host, "failed", "cannot write", cause, mend)
