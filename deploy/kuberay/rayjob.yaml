# One study, on a cluster that lasts as long as it does. Set the image, the lake and --gpus. It needs the secrets
# that raycluster.yaml describes, and the study: kubectl create configmap slidelake-study --from-file=study.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: slidelake-study
spec:
  entrypoint: slidelake --lake s3://my-bucket/lake --gpus 8 --autoscale run /study/study.yaml
  shutdownAfterJobFinishes: true
  backoffLimit: 2 # a rerun goes on where the last one stopped
  rayClusterSpec:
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
              volumeMounts: [{name: study, mountPath: /study}]
          volumes: [{name: study, configMap: {name: slidelake-study}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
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
