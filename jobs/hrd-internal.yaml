# HRD paper, Tables 1 and 2 and Figure 2: five-fold cross-validation within each TCGA cohort, 54 configurations each.
name: hrd-internal
patients:
  tcga-brca: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'tcga-brca'
  tcga-luad: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'tcga-luad'
  tcga-ucec: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'tcga-ucec'
task: {kind: regression, thresholds: [">42", median, tertiles]}
extractors:
  retccl-hrd: {encoder: retccl, recipe: hrd-paper, weights: weights/best_ckpt.pth}
  conch-hrd: {encoder: conch, recipe: hrd-paper}
  gpfm-hrd: {encoder: gpfm, recipe: hrd-paper}
  uni-hrd: {encoder: uni, recipe: hrd-paper}
  uni2-hrd: {encoder: uni2, recipe: hrd-paper}
  virchow2-hrd: {encoder: virchow2, recipe: hrd-paper}
grid:
  extractor: [retccl-hrd, conch-hrd, gpfm-hrd, uni-hrd, uni2-hrd, virchow2-hrd]
  model: [attmil, sure]
  bag_size: [600, 800, 1000, 1200, all]
  sampling: cluster_weighted
exclude: [{model: sure, bag_size: all}]
folds: 5
