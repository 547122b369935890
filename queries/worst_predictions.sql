-- The patients that each configuration gets most wrong, averaged over seeds. For regression and classification.
-- $study: which study.
-- $split = test: out-of-fold rows, or an external set's name.
-- $top = 10: how many patients per configuration.
SELECT
    population,
    configuration,
    cohort,
    patient,
    any_value(target) AS target,
    avg(prediction) AS prediction,
    avg(CASE WHEN (SELECT record ->> '$.study.task.kind' FROM runs WHERE study = $study AND latest) = 'regression'
        THEN abs(prediction - target) ELSE 1 - probabilities[TRY_CAST(target + 1 AS INT)] END) AS error
FROM predictions
WHERE study = $study AND split = $split AND target IS NOT NULL AND model <> 'trivial'
GROUP BY population, configuration, cohort, patient
QUALIFY row_number() OVER (PARTITION BY population, configuration ORDER BY error DESC, patient) <= $top::INT
ORDER BY population, configuration, error DESC
