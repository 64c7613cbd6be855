"""What the `[slurm]` table turns on."""

from nodevet.agent.handle import Integration
from nodevet.schedulers.slurm.diagnosis import examine
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.reconciler import SlurmReconciler
from nodevet.schedulers.slurm.withdrawal import withdraw

INTEGRATION = Integration(SlurmOptions, SlurmReconciler, examine, withdraw)
