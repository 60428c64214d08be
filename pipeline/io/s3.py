"""S3, also for keys that are limited to a prefix."""

from contextlib import suppress
from typing import Any

from s3fs import S3FileSystem


class S3(S3FileSystem):
    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        """To such keys, S3 answers "forbidden" for a missing file too. A listing tells which it is."""
        try:
            return await super()._call_s3(method, *arguments, **options)
        except PermissionError:
            if method in ("head_object", "get_object"):
                key = options["Key"]
                for prefix in (key, f"{key}/"):  # The second is for the allowed prefix itself.
                    with suppress(PermissionError):
                        listed = await super()._call_s3(
                            "list_objects_v2", Bucket=options["Bucket"], Prefix=prefix, MaxKeys=1
                        )
                        if all(one["Key"] != key for one in listed.get("Contents", ())):
                            raise FileNotFoundError(f"{options['Bucket']}/{key}") from None
                        break
            raise

    def has_bucket(self, bucket: str, prefix: str) -> bool:
        """Such keys cannot ask about the bucket itself."""
        with suppress(FileNotFoundError, PermissionError):
            return bool(self.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/", MaxKeys=1))
        return False
