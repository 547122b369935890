"""Each job from start to end, with its workers: embed, study, predict, remove and doctor."""
