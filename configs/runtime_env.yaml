# For a cluster that has only Ray 2.61. From a clone:
#   ray job submit --runtime-env configs/runtime_env.yaml -- embank train CONFIG run.dir=/mnt/shared/runs/NAME
# Each node installs Embank from the uploaded copy, which takes minutes. It does so again when any file there changes.
working_dir: .
excludes: [/.git, /benchmarks, /docs, /tests]
pip:
  # From a project of your own, name a wheel in it, or "embank[cpu] @ git+URL". Use [gpu] on nodes with GPUs.
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}[cpu]
config:
  setup_timeout_seconds: 1800
env_vars:
  # `ray job stop` kills the job after this long, and by default after 3 s. A checkpoint is saved in that time.
  RAY_JOB_STOP_WAIT_TIME_S: "300"
