# Every classification method as shipped, except those for CLIP, on natural domains. Set DATA_DIR,
# MODEL.CKPT_PATH, CORRUPTION.TYPE, and SOURCE.DATA_DIR for the methods that need source images.
BENCHMARK: domains
CORRUPTION.SAMPLE: 700
GRID:
  - CFG: [source, keel, midea, adma, neo, lame, tent, pseudo_label, rpl, eta, eata, sar, deyo, roid, cmf, rem, m2a]
  - CFG: keel
    SOURCE.STATISTICS: none
  - CFG: keel
    KEEL.CLASS_SHARES: balanced
  - CFG: [scalar, versatile, vdp, adacontrast, rotta, santa, rmt, gtta, norm, vida, cotta, dpcore, foa, memo]
  - CFG: [input_alignment, pea, actmad, actmad_vit, spa, zerosiam]
