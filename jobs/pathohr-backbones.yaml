# PathoHR, Figure 3: other backbones and MIL models, here on censored overall survival.
name: pathohr-backbones
patients: >
  SELECT cohort, patient, OS_MONTHS AS time, OS_STATUS = '1:DECEASED' AS event
  FROM labels WHERE cohort = 'tcga-brca'
slides: preparation = 'diagnostic'
task: {kind: survival, times: [36, 60]}
extractors:
  uni-pathohr: {encoder: uni, recipe: pathohr}
  resnet50-pathohr: {encoder: resnet50, recipe: pathohr}
  phikon-pathohr: {encoder: phikon, recipe: pathohr}
  conch-pathohr: {encoder: conch, recipe: pathohr}
grid:
  extractor: [uni-pathohr, resnet50-pathohr, phikon-pathohr, conch-pathohr]
  model: [attmil, sure, tangle, pathohr]
folds: 5
