"""Convert HDR pixels (PQ or HLG, ITU-R BT.2100) to 8-bit sRGB.

The reference white of ITU-R BT.2408 maps to 255, and brighter highlights are clipped. Color primaries and
transfer functions are identified by their CICP codes (ITU-T H.273).
"""

import re
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

PQ, HLG = 16, 18
HDR_TRANSFERS = (PQ, HLG)
REFERENCE_WHITE_NITS = 203
HLG_PEAK_NITS, HLG_SYSTEM_GAMMA = 1000, 1.2
BT709, UNSPECIFIED, BT2020, DISPLAY_P3 = 1, 2, 9, 12
BT709_LUMINANCE = np.array([0.2126, 0.7152, 0.0722], np.float32)
TO_BT709 = {
    BT709: [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
MAX_UINT16 = 2**16 - 1
HEADER_BYTE_COUNT = 2**14
# Pillow does not report the CICP codes of an AVIF file or an ICC profile, nor in all versions a PNG file's.
CICP_PATTERNS = {"PNG": rb"\x00{3}\x04cICP(.)(.)", "AVIF": rb"colrnclx\x00(.)\x00(.)"}
ICC_CICP_PATTERN = rb"cicp\x00{4}(.)(.)"


def read_hdr_codes(image: Any) -> tuple[int, int] | None:
    """Return `(primaries, transfer)` of an HDR image, or `None`. Call it before Pillow loads the pixels."""
    match = None
    if image.format in CICP_PATTERNS and getattr(image, "fp", None) and not image.fp.closed:
        offset = image.fp.tell()
        image.fp.seek(0)
        match = re.search(CICP_PATTERNS[image.format], image.fp.read(HEADER_BYTE_COUNT), re.DOTALL)
        image.fp.seek(offset)
    match = match or re.search(ICC_CICP_PATTERN, image.info.get("icc_profile") or b"", re.DOTALL)
    return (ord(match[1]), ord(match[2])) if match and ord(match[2]) in HDR_TRANSFERS else None


def convert_hdr_to_srgb(signal: np.ndarray, primaries: int, transfer: int) -> Image.Image:
    """Return the 8-bit sRGB image of an HDR signal.

    Args:
        signal: Full-range uint16 values of shape `(height, width, 3)`.
        primaries: The CICP code of its color primaries.
        transfer: The CICP code of its transfer function, `PQ` or `HLG`.
    """
    matrix = TO_BT709.get(BT2020 if primaries == UNSPECIFIED else primaries)
    if matrix is None:
        raise ValueError(f"it is HDR with unsupported color primaries (CICP {primaries}). Convert it to SDR.")
    light = _build_linearization_table(transfer)[signal] @ np.array(matrix, np.float32).T
    if transfer == HLG:
        luminance = (light @ BT709_LUMINANCE).clip(0)[..., None]
        light *= HLG_PEAK_NITS * luminance ** (HLG_SYSTEM_GAMMA - 1)
    indices = (light * (MAX_UINT16 / REFERENCE_WHITE_NITS)).clip(0, MAX_UINT16).astype(np.uint16)
    return Image.fromarray(_build_srgb_table()[indices])


@cache
def _build_linearization_table(transfer: int) -> np.ndarray:
    """Map each uint16 code to display light in nits for PQ, or to scene light in [0, 1] for HLG."""
    signal = np.linspace(0, 1, MAX_UINT16 + 1)
    if transfer == PQ:
        root = signal ** (32 / 2523)
        light = 10000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    else:
        upper_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 1 / 2, signal**2 / 3, upper_segment)
    return light.astype(np.float32)


@cache
def _build_srgb_table() -> np.ndarray:
    light = np.linspace(0, 1, MAX_UINT16 + 1)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().astype(np.uint8)
