# kubectl create secret generic cgnc --from-literal=RAY_AUTH_MODE=token \
#   --from-literal=RAY_AUTH_TOKEN="$(openssl rand -hex 32)"    # and the AWS_* variables, unless the nodes have a role
# kubectl apply -f jobs/cluster/kuberay.yaml                   # after setting `image` to where you pushed yours
# The image needs Python 3.14, as does any driver outside it: Ray refuses to mix versions.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: cgnc
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    envFrom: &secrets
      - secretRef: { name: cgnc }
  headGroupSpec:
    # The head runs the driver and no work. Keep it off preemptible nodes.
    rayStartParams: { num-cpus: "0" }
    template:
      spec:
        containers:
          - name: ray-head
            image: &image cgnc:py3.14
            envFrom: *secrets
            resources:
              limits: { cpu: "4", memory: 16Gi }
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: *image
              envFrom: *secrets
              resources:
                limits: { cpu: "16", memory: 32Gi }
    # Where a cluster has GPUs, every model runs on them. Set maxReplicas to 0 here to work on the CPU group.
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: ray-worker
              image: *image
              envFrom: *secrets
              resources:
                limits: { cpu: "14", memory: 48Gi, nvidia.com/gpu: "1" }
