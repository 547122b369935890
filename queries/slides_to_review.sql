-- The slides that a person should look at, worst first: failed, scant, inked, blurred, pale or unlike their cohort.
-- $cohort = NULL: which cohort, if not all.
-- $extractor = NULL: whose patches, if not every extractor's.
-- $least = 1: the least severity to list. It is how many times over its limit the slide's worst measure is.
WITH listed AS (
    SELECT cohort, slide, mpp, CASE WHEN count(mpp) OVER own >= 3 THEN median(mpp) OVER own END AS usual_mpp
    FROM slides
    WHERE excluded IS NULL AND cohort = coalesce($cohort, cohort)
    WINDOW own AS (PARTITION BY cohort)
), measured AS (
    SELECT
        *,
        unreadable / (patches + unreadable) AS damage,
        ink_mm2 / greatest(ink_mm2 + tissue_mm2, 0.001) AS ink,
        greatest(mpp / usual_mpp, usual_mpp / mpp) AS scale_ratio,
        CASE WHEN count(red) OVER own >= 5 AND red IS NOT NULL THEN
            list_distance([red, green, blue], [median(red) OVER own, median(green) OVER own, median(blue) OVER own])
        END AS colour_distance
    FROM embedded JOIN listed USING (cohort, slide)
    WINDOW own AS (PARTITION BY cohort, extractor)
), findings AS (
    SELECT cohort, patient, slide, extractor, unnest([
        {'severity': 1.01 / (tissue_mm2 + 0.01), 'reason': format('only {:.2f} mm² of tissue', tissue_mm2)},
        {'severity': ink / 0.1, 'reason': format('{:.0f}% is ink', 100 * ink)},
        {'severity': blur / 0.2, 'reason': format('{:.0f}% of the tissue is blurred', 100 * blur)},
        {'severity': damage / 0.01, 'reason': format('{:.0f}% of the patches are unreadable', 100 * damage)},
        {'severity': 25 / (256 - least(red, green, blue)), 'reason': 'the stain is very pale'},
        {'severity': colour_distance / 80, 'reason': 'its colour is unlike the cohort''s'},
        {'severity': scale_ratio / 3, 'reason': format('{:.3g} µm/px, in a cohort of {:.3g}', mpp, usual_mpp)}
    ], recursive := true)
    FROM measured
    UNION ALL
    SELECT cohort, patient, slide, extractor, 'infinity'::DOUBLE, cause
    FROM failures SEMI JOIN listed USING (cohort, slide)
)
SELECT
    cohort,
    patient,
    slide,
    extractor,
    round(max(severity), 2) AS severity,
    coalesce(string_agg(reason, '; ' ORDER BY severity DESC, reason) FILTER (severity >= 1), '') AS reasons
FROM findings
WHERE extractor = coalesce($extractor, extractor)
GROUP BY cohort, patient, slide, extractor
HAVING max(severity) >= $least::DOUBLE
ORDER BY max(severity) DESC, cohort, slide, extractor
