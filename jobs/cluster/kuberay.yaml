# For KubeRay 1.6 or later, which makes the cluster's token and gives it to every container.
# kubectl create secret generic cgnc --from-literal=AWS_ACCESS_KEY_ID=... # and so on, unless the nodes have a role
# kubectl apply -f jobs/cluster/kuberay.yaml                   # after setting `image` to where you pushed yours
# The image needs Python 3.14, as does any driver outside it: Ray refuses to mix versions.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: cgnc
spec:
  rayVersion: "2.61.0"
  authOptions: { mode: token }
  enableInTreeAutoscaling: true
  # Version 2 says when it cannot start a node, which is how a job learns whether there are GPUs.
  autoscalerOptions: { version: v2, idleTimeoutSeconds: 300 }
  headGroupSpec:
    # The head runs the driver and no work. Keep it off preemptible nodes.
    rayStartParams: { num-cpus: "0" }
    template:
      spec:
        containers:
          - name: ray-head
            image: &image cgnc:py3.14
            envFrom: &secrets
              - secretRef: { name: cgnc, optional: true }
            # A pod that asks for no GPU would otherwise see all of its node's.
            env: &no-gpus
              - { name: NVIDIA_VISIBLE_DEVICES, value: void }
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
              env: *no-gpus
              resources:
                limits: { cpu: "16", memory: 32Gi }
    # Where a cluster has GPUs, every model runs on them. --device cpu works on the other group.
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
