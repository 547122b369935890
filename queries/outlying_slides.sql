-- The slides whose mean vector lies furthest from the cohort's median: another stain, tissue or scanner.
-- $extractor: whose vectors.
-- $cohort: which cohort.
-- $top = 20: how many slides.
WITH positions AS MATERIALIZED (
    SELECT patient, slide, unnest(embedding) AS value, generate_subscripts(embedding, 1) AS position
    FROM means WHERE cohort = $cohort
), distances AS (
    SELECT patient, slide, sqrt(sum((value - centre) ** 2)) AS distance
    FROM positions JOIN (SELECT position, median(value) AS centre FROM positions GROUP BY position) USING (position)
    GROUP BY patient, slide
)
SELECT patient, slide, distance, distance / median(distance) OVER () AS times_typical
FROM distances
ORDER BY distance DESC, slide
LIMIT $top::INT
