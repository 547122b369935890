# HRD paper, Figure 7: the three ways of sampling a bag.
name: hrd-sampling
patients: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'tcga-brca'
task: {kind: regression, thresholds: [">42"]}
extractors:
  retccl-hrd: {encoder: retccl, recipe: hrd-paper, weights: weights/best_ckpt.pth}
  conch-hrd: {encoder: conch, recipe: hrd-paper}
  gpfm-hrd: {encoder: gpfm, recipe: hrd-paper}
  uni-hrd: {encoder: uni, recipe: hrd-paper}
  uni2-hrd: {encoder: uni2, recipe: hrd-paper}
  virchow2-hrd: {encoder: virchow2, recipe: hrd-paper}
grid:
  extractor: [retccl-hrd, conch-hrd, gpfm-hrd, uni-hrd, uni2-hrd, virchow2-hrd]
  model: attmil
  sampling: [cluster_weighted, clustered_random, random]
  bag_size: [50, 100, 200, 400, 600, 800, 1000, 1200, 2000, 4000]
folds: 5
