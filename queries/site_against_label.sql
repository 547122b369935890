-- A target by contributing site. Where sites differ much, a model can score well by recognising the site.
-- $patients: SQL that gives cohort, patient and a numeric or boolean target.
WITH sited AS (
    SELECT cohort, site, target::DOUBLE AS target
    FROM (SELECT cohort, patient, target FROM query($patients) WHERE target IS NOT NULL)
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
