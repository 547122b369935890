-- A target in bins of equal width, before and after upsampling. Training runs this file on each training fold.
-- $patients: SQL that gives cohort, patient and a numeric target. Those whom a study would train on are counted.
-- $slides = sample_type IS DISTINCT FROM 'normal': a condition on the slides relation, as in a study.
-- $bins = 7: how many bins.
-- $alpha = 0.65: no bin gains more than this share of the largest.
-- $beta = 0.25: a bin gains this share of its gap to the largest.
WITH known AS (
    SELECT patient, target::DOUBLE AS target FROM usable_patients
), span AS (
    SELECT min(target) AS lowest, max(target) - min(target) AS width FROM known
), binned AS (
    SELECT patient, CASE WHEN width > 0 THEN least(floor((target - lowest) * $bins::INT / width), $bins::INT - 1) ELSE 0 END AS bin
    FROM known, span
), counted AS (
    SELECT
        bin::INT AS bin,
        count(patient) AS before,
        max(count(patient)) OVER () AS largest,
        list(patient ORDER BY patient) FILTER (patient IS NOT NULL) AS members
    FROM range($bins::INT) AS bins(bin) LEFT JOIN binned USING (bin)
    GROUP BY bin
)
SELECT
    bin,
    lowest + width * bin / $bins::INT AS low,
    lowest + width * (bin + 1) / $bins::INT AS high,
    before,
    -- Decimals, so that 0.29 × 100 is 29.
    CASE WHEN before = 0 THEN 0
        ELSE floor(least(round(largest * $alpha::DECIMAL(12, 6)), (largest - before) * $beta::DECIMAL(12, 6)))
    END::BIGINT AS added,
    before + added AS after,
    members
FROM counted, span
ORDER BY bin
