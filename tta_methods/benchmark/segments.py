"""Plans the segments of a stream with the protocol that a config selects."""

from collections.abc import Iterable

from tta_methods.config.schema import Config
from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS
from tta_methods.data.dataset import Domain
from tta_methods.engine.builders import build_dataset
from tta_methods.errors import InputError
from tta_methods.protocols.base import Segment

SEVERITIES = range(1, 6)
# CoTTA's ten corruption orders, as indices into STANDARD_CORRUPTIONS.
COTTA_ORDERS = (
    (10, 13, 0, 5, 6, 4, 2, 14, 3, 12, 1, 8, 7, 9, 11),
    (14, 1, 6, 8, 11, 9, 3, 12, 0, 10, 4, 2, 13, 7, 5),
    (11, 3, 0, 1, 7, 8, 4, 6, 12, 14, 13, 10, 2, 5, 9),
    (1, 9, 4, 13, 7, 12, 10, 2, 3, 8, 11, 0, 5, 14, 6),
    (13, 4, 6, 7, 9, 2, 10, 5, 8, 14, 0, 1, 11, 3, 12),
    (5, 7, 9, 1, 3, 11, 6, 10, 8, 12, 4, 0, 13, 14, 2),
    (8, 2, 14, 11, 6, 4, 13, 7, 3, 5, 10, 12, 1, 9, 0),
    (4, 6, 2, 9, 7, 14, 0, 8, 1, 10, 11, 5, 13, 3, 12),
    (3, 5, 6, 1, 0, 4, 14, 9, 11, 13, 8, 7, 10, 12, 2),
    (11, 0, 3, 6, 8, 4, 14, 9, 13, 12, 1, 2, 7, 5, 10),
)


def plan_segments(cfg: Config) -> list[Segment]:
    """Return the segments of the stream of `cfg`. Raise `InputError` if its protocol plans invalid ones."""
    if cfg.task.is_dense and cfg.protocol.orders_by_label:
        raise InputError(f"SETTING {cfg.setting} orders images by their class, so it requires a classifier.")
    protocol = cfg.protocol(
        corruptions=_list_corruptions(cfg),
        severities=cfg.corruption.severity,
        rounds=cfg.corruption.rounds,
        full_ramp=cfg.corruption.full_ramp,
        severity_loop=cfg.corruption.severity_loop,
    )
    segments = list(protocol.plan_segments())
    if not segments:
        raise InputError(f"SETTING {cfg.setting} must plan at least one segment; got none.")
    for segment in segments:
        if not (isinstance(segment, Segment) and segment.domains):
            raise InputError(f"SETTING {cfg.setting} must plan Segments with a domain; got {segment!r}.")
    for corruption, severity in list_domains(segments):
        if severity not in SEVERITIES:
            raise InputError(
                f"SETTING {cfg.setting} must plan severities from 1 to 5; got {severity!r} for {corruption}."
            )
    return segments


def list_domains(segments: Iterable[Segment]) -> list[Domain]:
    """Return the distinct domains of `segments`, in order of first appearance."""
    return list(dict.fromkeys(domain for segment in segments for domain in segment.domains))


def _list_corruptions(cfg: Config) -> list[str]:
    corruptions = list(cfg.corruption.type)
    if cfg.corruption.order is not None:
        if unknown := [name for name in corruptions if name not in STANDARD_CORRUPTIONS]:
            raise InputError(f"CORRUPTION.ORDER arranges only the 15 standard corruptions; got {unknown}.")
        ordered = (STANDARD_CORRUPTIONS[index] for index in COTTA_ORDERS[cfg.corruption.order])
        corruptions = [name for name in ordered if name in corruptions]
    return corruptions or list(build_dataset(cfg).get_default_domain_order(cfg.model.ckpt_path))
