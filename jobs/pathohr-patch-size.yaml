# PathoHR's claim: small patches with the encoder do as well as large ones without it. Sides are as 16 to 24.
# The report gives each configuration's time and memory beside its accuracy.
name: pathohr-patch-size
patients: >
  SELECT cohort, patient, OS_MONTHS AS time, OS_STATUS = '1:DECEASED' AS event
  FROM labels WHERE cohort = 'tcga-brca'
slides: preparation = 'diagnostic'
task: {kind: survival, horizon: 60, censored: drop, loss: mse}  # death within five years
extractors:
  uni-pathohr: {encoder: uni, recipe: pathohr}
  uni-pathohr-384: {encoder: uni, recipe: {preset: pathohr, patch_px: 384}}
grid:
  extractor: [uni-pathohr, uni-pathohr-384]
  model: [tangle, pathohr]
  width: 256
exclude: [{extractor: uni-pathohr-384, model: pathohr}]
folds: 5
