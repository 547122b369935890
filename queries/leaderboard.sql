-- A study's configurations, best first, with 95% intervals.
-- $study: which study.
-- $metric = NULL: which metric; by default the study's main one.
-- $split = NULL: out-of-fold rows (test), or an external set's name; by default all.
SELECT population, split, configuration, metric, value, low, high
FROM metrics
WHERE study = $study
    AND scope = 'pooled'
    AND split = coalesce($split, split)
    AND metric = coalesce($metric, (SELECT record ->> 'main_metric' FROM runs WHERE study = $study AND latest))
ORDER BY population, split, CASE WHEN regexp_matches(metric, '^(rmse|mae|brier|binned)') THEN value ELSE -value END
