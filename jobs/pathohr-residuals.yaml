# PathoHR, Table 2: each similarity with and without the blocks' residual connections.
name: pathohr-residuals
patients: >
  SELECT cohort, patient, OS_MONTHS AS time, OS_STATUS = '1:DECEASED' AS event
  FROM labels WHERE cohort = 'tcga-brca'
slides: preparation = 'diagnostic'
task: {kind: survival, horizon: 60, censored: drop, loss: mse}  # death within five years
extractors:
  uni-pathohr: {encoder: uni, recipe: pathohr}
grid:
  extractor: uni-pathohr
  model: [tangle, pathohr]
  similarity: [pooled, cosine, semantic, tome]
  residual: [true, false]
  pretrain: true
split: [8, 1, 1]
