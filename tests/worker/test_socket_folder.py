import os
from pathlib import Path

from spectre_ray.worker.socket_folder import SocketFolder


def test_a_new_folder_sweeps_away_a_dead_owners_and_no_other():
    dead, live = SocketFolder(), SocketFolder()
    for folder in (dead, live):
        (Path(folder.path) / "commands").touch()
    os.close(dead._lock)  # as dying does

    SocketFolder().remove()

    assert [Path(folder.path).exists() for folder in (dead, live)] == [False, True]
    live.remove()
    assert not Path(live.path).exists()
