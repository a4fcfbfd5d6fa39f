"""Reads `offload_optimizer` and `offload_param`, which together choose one `offload`."""

from typing import NamedTuple

from zero_jax._deepspeed import keys, kinds
from zero_jax._deepspeed.section import Section


class _Request(NamedTuple):
    """One of the two sections. `key` is its name, or that of the deprecated switch for it."""

    key: str
    device: str | None
    section: Section | None = None


def read(zero: Section, stage: int) -> tuple[str | None, str | None]:
    """Returns `offload` and `offload_dir`."""
    state = _request(zero, "offload_optimizer", "cpu_offload")
    params = _request(zero, "offload_param", "cpu_offload_param")
    if state.device and stage == 0:
        zero.ignore(state.key, "As in DeepSpeed, it has no effect at stage 0.")
        state = state._replace(device=None)
    if params.device and stage < 3:
        zero.ignore(params.key, keys.NEEDS_STAGE_3)
        params = params._replace(device=None)
    folder = _folder(state, params)
    if "nvme" in (state.device, params.device):
        if state.device != "nvme":
            zero.ignore(state.key, "With the params, the optimizer's state is on the disk too.")
        if params.device != "nvme" and stage == 3:
            zero.ignore(params.key, "With the optimizer's state, stage 3 has its params on disk.")
        return "disk", folder
    if params.device and not state.device:
        zero.ignore(state.key, "With the params, the optimizer's state is offloaded too.")
    return "all" if params.device else "optimizer" if state.device else None, None


def _request(zero: Section, key: str, deprecated: str) -> _Request:
    if zero.spelling(key, deprecated) == deprecated:
        return _Request(deprecated, "cpu" if zero.get(deprecated, kinds.flag, fill=False) else None)
    section = zero.section(key)
    device = section.get("device", kinds.choice(["none", "cpu", "nvme"]), "none", keyword=key)
    device = None if device == "none" else device
    if section.get("ratio", kinds.number, 1.0, fill=1.0) != 1 and device:
        raise section.refuse("ratio", "The state is offloaded whole or not at all. Remove it.")
    if not device:
        section.ignore("ratio", "Nothing is offloaded.")
    section.raw("nvme_path")
    section.ignore_all(keys.DISK_IGNORED if device == "nvme" else keys.OFFLOAD_IGNORED)
    section.close()
    return _Request(key, device, section)


def _folder(*requests: _Request) -> str | None:
    """The first `nvme_path` of those that ask for the disk. There is one folder for all."""
    on_disk = [x.section for x in requests if x.device == "nvme" and x.section is not None]
    for request in requests:
        if request.device != "nvme" and request.section is not None:
            request.section.ignore("nvme_path", "This section puts nothing on the disk.")
    given = [section for section in on_disk if "nvme_path" in section] or on_disk[:1]
    folders = [section.get("nvme_path", kinds.folder) for section in given]
    if len(set(folders)) > 1:
        given[1].ignore("nvme_path", f"All files go in one folder, {given[0].name('nvme_path')}.")
    return next(iter(folders), None)
