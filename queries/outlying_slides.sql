-- The slides whose mean vector lies furthest from the cohort's median: another stain, tissue or scanner.
-- $extractor: whose vectors.
-- $cohort: which cohort.
-- $top = 20: how many slides.
WITH means AS (
    SELECT patient, slide, position, avg(value) AS value
    FROM (
        SELECT patient, slide, unnest(embedding) AS value, generate_subscripts(embedding, 1) AS position
        FROM embeddings WHERE cohort = $cohort
    )
    GROUP BY patient, slide, position
), distances AS (
    SELECT patient, slide, sqrt(sum((value - centre) ** 2)) AS distance
    FROM means JOIN (SELECT position, median(value) AS centre FROM means GROUP BY position) USING (position)
    GROUP BY patient, slide
)
SELECT patient, slide, distance, distance / median(distance) OVER () AS times_typical
FROM distances
ORDER BY distance DESC, slide
LIMIT $top::INT
