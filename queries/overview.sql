-- Each cohort's patients and slides, and how many of its patients have labels.
SELECT
    cohort,
    count(DISTINCT patient) AS patients,
    count(DISTINCT patient) FILTER (labelled) AS labelled_patients,
    count(*) AS slides,
    count(*) FILTER (sample_type = 'normal') AS normal_slides,
    count(excluded) AS excluded_slides,
    round(min(mpp), 4) AS finest_mpp,
    round(max(mpp), 4) AS coarsest_mpp
FROM (SELECT cohort, patient, sample_type, excluded, mpp FROM slides)
LEFT JOIN (SELECT cohort, patient, true AS labelled FROM labels) USING (cohort, patient)
GROUP BY cohort
ORDER BY cohort
