"""Choosing among tasks: sequences, curricula and parameter schedules."""

from lightning_rl.config.parts import Parts, Section, Stage

PARTS = Parts(
    sections={
        "continual": Section("continual:TaskSequence", Stage.STEER, "method", ("method",)),
        "curriculum": Section("curriculum:Curriculum", Stage.STEER, "teacher", ("teacher",)),
        "schedule": Section("schedule:ParameterSchedule", Stage.STEER, "start", ("start", "end")),
    }
)
