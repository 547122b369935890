-- The slides, and the patches of each, that make up patients' bags. Training runs this file.
-- $extractor: whose vectors fill the bags.
-- $patients = FROM slides: SQL that gives cohort and patient.
-- $slides = sample_type IS DISTINCT FROM 'normal': a condition on the slides relation.
-- $patches = NULL: a condition on the patches relation.
WITH chosen AS (
    FROM embedded
    SEMI JOIN query($patients) USING (cohort, patient)
    SEMI JOIN query('FROM slides WHERE excluded IS NULL AND (' || $slides || chr(10) || ')') USING (cohort, slide)
    WHERE extractor = $extractor
), narrowed AS (
    SELECT cohort, slide, list(patch ORDER BY patch) AS only_patches
    FROM query('FROM patches WHERE (' || coalesce($patches, 'false') || chr(10) || ')')
    WHERE extractor = $extractor
    GROUP BY cohort, slide
)
SELECT cohort, patient, slide, revision, coalesce(len(only_patches), patches) AS patches, only_patches, filter_version
FROM chosen LEFT JOIN narrowed USING (cohort, slide)
WHERE $patches IS NULL OR only_patches IS NOT NULL
ORDER BY cohort, patient, slide
