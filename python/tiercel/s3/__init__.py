"""How to reach a bucket, as AWS's own tools work it out.

The engine imports `connection`, and botocore with it, when it opens an s3:// path.
"""
