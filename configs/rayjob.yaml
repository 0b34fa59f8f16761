# A KubeRay RayJob: trainers on spot GPU machines, and rows in shard actors on machines with local NVMe that stay.
# NOT RUN. It has been checked against the schema of KubeRay 1.7.0, and has never been applied to a cluster.
#
# Supply the image, the bucket, the MLflow server, and your nodes' labels and taints. The image is
# rayproject/ray:2.61.0-py311 with a clone in /embank and `pip install "/embank[gpu]"`, so that a new spot machine has
# nothing to install. FBGEMM's CUDA build does not load on the shards' nodes, and torch pools there instead.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: embank
spec:
  entrypoint: >-
    embank train /embank/configs/criteo_dcn_v2.yaml
    data.train=s3://my-bucket/criteo/train data.eval=s3://my-bucket/criteo/eval
    run.dir=s3://my-bucket/runs/criteo storage.dir=/mnt/nvme mlflow.tracking_uri=http://mlflow:5000
    'cluster={workers: [2, 8], device: cuda, cpus_per_worker: 8, shard_actors: 4, shard_resources: {ssd: 1, CPU: 8}}'
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300"
  backoffLimit: 2  # If the head is lost, a new cluster resumes from run.dir.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true  # The run asks it for the trainers beyond the fewest.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # It runs the driver, and no worker.
      template:
        spec:
          nodeSelector: {capacity: on-demand}
          containers:
            - name: ray
              image: my-images/embank:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: shards
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        resources: {ssd: "1"}
        template:
          spec:
            nodeSelector: {capacity: on-demand, disk: nvme}
            containers:
              - name: ray
                image: my-images/embank:0.1.0
                resources:
                  limits: {cpu: "8", memory: 64Gi}
                volumeMounts: [{name: nvme, mountPath: /mnt/nvme}]
            volumes:
              - name: nvme
                hostPath: {path: /mnt/disks/nvme0, type: Directory}  # It must be writable by the image's user.
      - groupName: trainers
        replicas: 2  # KubeRay submits the job only once this many run.
        minReplicas: 2
        maxReplicas: 8
        template:
          spec:
            nodeSelector: {capacity: spot}
            tolerations: [{key: spot, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: my-images/embank:0.1.0
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
