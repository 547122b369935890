-- The size of each cluster in each patient's bag. Clusters are numbered within a patient.
-- $extractor: whose clusters.
-- $k = 50: which clustering.
SELECT
    cohort,
    patient,
    cluster,
    count(*) AS patches,
    count(*) / sum(count(*)) OVER (PARTITION BY cohort, patient) AS share,
    count(DISTINCT slide) AS slides
FROM clusters
WHERE extractor = $extractor AND k = $k::INT
GROUP BY cohort, patient, cluster
ORDER BY cohort, patient, cluster
