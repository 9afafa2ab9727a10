"""Creates nine job queues, each with one compute environment, in each region given."""

import os
import sys
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config

# Team and cluster, zone, instance types, desiredvCpus and maxvCpus. The sizes are made up.
QUEUES: list[tuple[str, str, list[str], int, int]] = [
    ("pt_r2p-gpu_cluster", "a", ["p4d.24xlarge"], 384, 384),
    ("pt_r2p-gpu_cluster", "b", ["p4d.24xlarge"], 96, 768),
    ("pt_r2p-gpu_cluster", "c", ["g4dn.xlarge", "g5"], 0, 256),
    ("pt_r2p-cpu_cluster", "a", ["c5.4xlarge"], 32, 256),
    ("pt_r2p-cpu_cluster", "b", ["optimal"], 0, 128),
    ("pt_r2p-trainium_cluster", "a", ["trn1.32xlarge"], 128, 512),
    ("pt_r2p-trainium_cluster", "c", ["trn1.2xlarge"], 0, 64),
    ("pt_core-gpu_cluster", "a", ["p4d.24xlarge"], 0, 1536),
    ("pt_core-cpu_cluster", "a", ["m5"], 0, 512),
]


def client(service: str, region: str) -> Any:
    url = os.environ.get("AWS_ENDPOINT_URL", "")
    if urlsplit(url).hostname != "127.0.0.1":
        sys.exit("AWS_ENDPOINT_URL must point at moto on 127.0.0.1")
    config = Config(proxies={}, retries={"total_max_attempts": 1}, read_timeout=300)
    return boto3.client(service, region_name=region, endpoint_url=url, config=config)


def seed(region: str, role: str) -> None:
    ec2, batch = client("ec2", region), client("batch", region)
    subnet = ec2.describe_subnets()["Subnets"][0]["SubnetId"]
    groups = ec2.describe_security_groups(GroupNames=["default"])["SecurityGroups"]
    for cluster, zone, types, desired, most in QUEUES:
        name = f"{cluster}-{region}{zone}"
        environment = batch.create_compute_environment(
            computeEnvironmentName=f"{name}-ce",
            type="MANAGED",
            state="ENABLED",
            serviceRole=role,
            computeResources={
                "type": "EC2",
                "minvCpus": 0,
                "desiredvCpus": desired,
                "maxvCpus": most,
                "instanceTypes": types,
                "instanceRole": "batch",
                "securityGroupIds": [groups[0]["GroupId"]],
                "subnets": [subnet],
            },
        )
        arn = environment["computeEnvironmentArn"]
        batch.create_job_queue(
            jobQueueName=name,
            state="ENABLED",
            priority=1,
            computeEnvironmentOrder=[{"order": 1, "computeEnvironment": arn}],
        )


def main(regions: list[str]) -> None:
    iam = client("iam", regions[0])
    role = iam.create_role(RoleName="batch", AssumeRolePolicyDocument="{}")["Role"]
    iam.create_instance_profile(InstanceProfileName="batch")
    for region in regions:
        seed(region, role["Arn"])


if __name__ == "__main__":
    main(sys.argv[1:])
