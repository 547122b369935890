# HRD paper, Table 3 and Figure 3: train on a whole TCGA cohort, and test on CPTAC.
# The paper's rows are tcga-luad → cptac-luad and tcga-ucec → cptac-ucec.
name: hrd-external
patients:
  tcga-luad: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'tcga-luad'
  tcga-ucec: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'tcga-ucec'
external:
  cptac-luad: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'cptac-luad'
  cptac-ucec: SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'cptac-ucec'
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
  model: [attmil, sure]
  bag_size: [600, 800, 1000, 1200, all]
exclude: [{model: sure, bag_size: all}]
folds: 0
final: refit
seeds: [0, 1, 2, 3, 4]
