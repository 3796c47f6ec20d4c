# A Ray cluster on AWS. Fill in ImageId, and then, from the repository's root:
#   ray up deploy/ray-up.yaml
#   ray exec deploy/ray-up.yaml 'corral up ~/corral/deploy/cluster.yaml --address auto --wait-for-nodes'
#   ray attach deploy/ray-up.yaml --port-forward 8000
cluster_name: corral
max_workers: 4
provider: {type: aws, region: us-west-2}
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default is Ubuntu 18.04, whose glibc is too old for vLLM. This prints the id to use:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-FILL-IN
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts: {"~/corral": "."}
rsync_filter: [.gitignore]
setup_commands:
  # A new machine may still be installing its updates, and Ubuntu's own pip refuses to install.
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-dev python3-venv
  - python3 -m venv ~/env && ~/env/bin/pip install --quiet uv
  - ~/env/bin/uv pip install --python ~/env "$HOME/corral[vllm,hf,ui,documents,audio,ray,redis]" boto3
  - grep -q '~/env/bin' ~/.bashrc || echo 'export PATH=~/env/bin:$PATH' >> ~/.bashrc
worker_setup_commands:
  - ~/env/bin/flashinfer download-kernels --mode minimal
# Ray's own start commands raise the limit on open files too, and these replace them.
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=none ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
