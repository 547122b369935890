-- A target by contributing site. Where sites differ much, a model can score well by recognising the site.
-- $patients: SQL that gives cohort, patient and a numeric or boolean target.
-- $slides = sample_type IS DISTINCT FROM 'normal': a condition on the slides relation, as in a study.
WITH sited AS (
    SELECT cohort, site, target::DOUBLE AS target
    FROM usable_patients
    JOIN (SELECT DISTINCT cohort, patient, site FROM slides) USING (cohort, patient)
)
SELECT
    cohort,
    site,
    count(*) AS patients,
    avg(target) AS mean,
    stddev(target) AS deviation,
    (avg(target) - any_value(cohort_mean)) / any_value(cohort_deviation) * sqrt(count(*)) AS z
FROM sited
JOIN (SELECT cohort, avg(target) AS cohort_mean, stddev(target) AS cohort_deviation FROM sited GROUP BY cohort)
    USING (cohort)
GROUP BY cohort, site
ORDER BY abs(z) DESC, cohort, site
