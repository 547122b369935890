-- Each patient's mean vector, over all of their patches.
-- $extractor: whose vectors.
-- $cohort: which cohort.
-- $slides = sample_type IS DISTINCT FROM 'normal': a condition on the slides relation.
WITH positions AS (
    SELECT cohort, patient, patches, unnest(embedding) AS value, generate_subscripts(embedding, 1) AS position
    FROM means
    SEMI JOIN query('FROM slides WHERE excluded IS NULL AND (' || $slides || chr(10) || ')') USING (cohort, slide)
    WHERE cohort = $cohort
), averaged AS (
    SELECT cohort, patient, position, weighted_avg(value, patches)::FLOAT AS value FROM positions GROUP BY ALL
)
SELECT cohort, patient, list(value ORDER BY position) AS embedding
FROM averaged
GROUP BY cohort, patient
ORDER BY patient
