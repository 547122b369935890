# A standing cluster whose GPU workers come and go with the work. For KubeRay 1.6 or later.
# Set the image, and make two secrets first: Ray's token, and the S3 and MLflow settings that every pod gets.
#   kubectl create secret generic slidelake-token --from-file=auth_token="$RAY_AUTH_TOKEN_PATH"
#   kubectl create secret generic slidelake --from-env-file=<(env | grep -E '^(AWS|MLFLOW)_')
# Its service is inside the cluster only: kubectl port-forward service/slidelake-head-svc 8265
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: slidelake
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: slidelake-token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"} # drivers only
    template:
      spec:
        containers:
          - name: ray-head
            image: slidelake:latest
            envFrom: [{secretRef: {name: slidelake}}]
            resources:
              limits: {cpu: "4", memory: 32Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: slidelake:latest
              envFrom: [{secretRef: {name: slidelake}}]
              resources:
                limits: {cpu: "12", memory: 64Gi, nvidia.com/gpu: "1"}
              volumeMounts: [{name: scratch, mountPath: /tmp}]
          volumes: [{name: scratch, emptyDir: {}}]
