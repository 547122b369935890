-- Each patient's mean vector, over all of their patches.
-- $extractor: whose vectors.
-- $cohort: which cohort.
SELECT cohort, patient, list(value ORDER BY position) AS embedding
FROM (
    SELECT cohort, patient, position, avg(value)::FLOAT AS value
    FROM (
        SELECT cohort, patient, unnest(embedding) AS value, generate_subscripts(embedding, 1) AS position
        FROM embeddings WHERE cohort = $cohort
    )
    GROUP BY cohort, patient, position
)
GROUP BY cohort, patient
ORDER BY patient
