# ray up jobs/cluster/ray-up.yaml    # after setting `image` to where you pushed yours
# Workers reach S3 through an instance profile: add yours under each node_config, as IamInstanceProfile.
# The head's profile also needs ssm:GetParameters, to look up the ImageId.
# The image needs Python 3.14, as does any driver outside it: Ray refuses to mix versions.
cluster_name: cgnc
max_workers: 16
provider: { type: aws, region: us-west-2 }
auth: { ssh_user: ubuntu }
docker: { image: "cgnc:py3.14", container_name: cgnc }
head_node_type: head
available_node_types:
  head:
    # The head runs the driver and no work, on a node that is not preemptible.
    resources: { CPU: 0 }
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default image is older than the NVIDIA driver that torch's CUDA needs. This one also has Docker.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk [{ DeviceName: /dev/sda1, Ebs: { VolumeSize: 200 } }]
  cpu:
    max_workers: 8
    resources: { CPU: 16 }
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *ami
      InstanceMarketOptions: { MarketType: spot }
      BlockDeviceMappings: *disk
  # Where a cluster has GPUs, every model runs on them. --device cpu works on the other group.
  gpu:
    max_workers: 8
    resources: { CPU: 16, GPU: 1 }
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *ami
      InstanceMarketOptions: { MarketType: spot }
      BlockDeviceMappings: *disk
# The image has everything. Ray's default set-up would install another Ray over it.
setup_commands: []
head_setup_commands: []
