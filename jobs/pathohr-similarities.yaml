# PathoHR, Table 1: the six similarities beside the head alone, after Intra pretraining.
# For cross-validation, which says far more on so few deaths, put `folds: 5` in place of `split`.
name: pathohr-similarities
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
  similarity: [pooled, euclidean, cosine, attention, semantic, tome]
  pretrain: true
split: [8, 1, 1]
