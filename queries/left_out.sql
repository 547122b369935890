-- The patients whom a study's latest run left out, and why. Its report only counts them.
-- $study: which study.
SELECT
    population.key AS population,
    patient_set.key AS split,
    patient.value ->> 0 AS cohort,
    patient.value ->> 1 AS patient,
    reason.key AS reason
FROM (FROM runs WHERE study = $study AND latest),
    json_each(record, '$.populations') AS population,
    json_each(population.value, '$.rolls') AS patient_set,
    json_each(patient_set.value, '$.left_out') AS reason,
    json_each(reason.value) AS patient
ORDER BY ALL
