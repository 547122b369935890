-- How much of each cohort each extractor has embedded.
SELECT
    cohort,
    extractor,
    count(e.slide) AS embedded,
    count(f.slide) AS failed,
    count(*) - count(e.slide) - count(f.slide) AS missing,
    coalesce(sum(e.patches), 0)::BIGINT AS patches,
    coalesce(sum(e.unreadable), 0)::BIGINT AS unreadable_patches
FROM (SELECT cohort, slide FROM slides WHERE excluded IS NULL)
CROSS JOIN (SELECT extractor FROM extractors)
LEFT JOIN embedded e USING (cohort, slide, extractor)
LEFT JOIN failures f USING (cohort, slide, extractor)
GROUP BY cohort, extractor
HAVING count(e.slide) + count(f.slide) > 0
ORDER BY cohort, extractor
