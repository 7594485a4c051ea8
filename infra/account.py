"""Read-only checks of the AWS account: its identity, GPU quota, zones and Lambda concurrency."""

import re
from dataclasses import dataclass
from typing import Self

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from emberline import aws
from emberline.protocol.errors import SetupError, Unavailable
from infra.sizing import Gpu

_GPU_QUOTA = "L-DB2E81BA"  # vCPUs of running on-demand G and VT instances
_NEVER_RESERVED = 100  # Lambda keeps this much concurrency for the account's other functions


@dataclass(frozen=True)
class Account:
    id: str
    partition: str
    region: str

    @classmethod
    def current(cls) -> Self:
        try:
            session = boto3.Session()
            if not session.region_name:
                raise SetupError("No AWS region is set. Set AWS_DEFAULT_REGION, or a profile that has one.")
            caller = session.client("sts").get_caller_identity()
        except (BotoCoreError, ClientError) as error:
            advice = "Set AWS_PROFILE, or sign in again."
            raise SetupError(
                f"AWS credentials cannot be checked: {str(error).rstrip('.')}. {advice}"
            ) from error
        return cls(caller["Account"], caller["Arn"].split(":")[1], session.region_name)

    def __str__(self) -> str:
        return f"account {self.id} in {self.region}"

    def check_gpu_quota(self, gpu: Gpu, count: int, *, is_update: bool) -> str:
        """Fails if the quota is too low: the stacks could still deploy, but every call would get a 503."""
        to_update = gpu.instance_vcpus * (count + 1)
        vcpus = to_update if is_update else gpu.instance_vcpus * count
        why = "starts a new instance before it stops the old"
        needs = f"this update needs {vcpus}, since it {why}"
        if not is_update:
            needs = f"this needs {vcpus}. A later update needs {to_update}, since it {why}"
        try:
            with aws.aws_call("Service Quotas"):
                reply = aws.client("service-quotas").get_service_quota(
                    ServiceCode="ec2", QuotaCode=_GPU_QUOTA
                )
        except Unavailable as error:
            return f"not checked; of G and VT vCPUs, {needs}. {error}"
        if (allowed := int(reply["Quota"]["Value"])) < vcpus:
            raise SetupError(
                f"The {self} may run {allowed} vCPUs of GPU instances, and {needs}. Ask for more: "
                f"aws service-quotas request-service-quota-increase --region {self.region} "
                f"--service-code ec2 --quota-code {_GPU_QUOTA} --desired-value {vcpus}"
            )
        return f"{allowed} vCPUs, and {needs}"

    def zones_with(self, gpu: Gpu) -> list[str]:
        wanted = [{"Name": "instance-type", "Values": list(gpu.instance_types)}]
        with aws.aws_call("EC2"):
            reply = aws.client("ec2").describe_instance_type_offerings(
                LocationType="availability-zone", Filters=wanted
            )
        places = {offer["Location"] for offer in reply["InstanceTypeOfferings"]}
        # The pattern leaves out Local Zones, whose names are longer.
        zones = sorted(place for place in places if re.fullmatch(f"{self.region}[a-z]", place))
        if not zones:
            kinds = " or ".join(gpu.instance_types)
            raise SetupError(f"{self.region} has no {kinds}. Choose another region or --gpu-memory.")
        return zones

    def reservable_calls(self) -> int:
        with aws.aws_call("Lambda"):
            limits = aws.client("lambda").get_account_settings()["AccountLimit"]
        return int(limits["UnreservedConcurrentExecutions"]) - _NEVER_RESERVED
