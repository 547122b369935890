-- How many of the patients that a study would train on have each value of a target, per cohort.
-- $patients: SQL that gives cohort, patient and target.
-- $slides = sample_type IS DISTINCT FROM 'normal': a condition on the slides relation, as in a study.
SELECT cohort, target, count(*) AS patients, count(*) / sum(count(*)) OVER (PARTITION BY cohort) AS share
FROM usable_patients
GROUP BY cohort, target
ORDER BY cohort, target
