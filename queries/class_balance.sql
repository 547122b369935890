-- How many patients have each value of a target, per cohort.
-- $patients: SQL that gives cohort and target.
SELECT cohort, target, count(*) AS patients, count(*) / sum(count(*)) OVER (PARTITION BY cohort) AS share
FROM query($patients)
GROUP BY cohort, target
ORDER BY cohort, target
