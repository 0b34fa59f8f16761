from tests.support.s3 import impatient_s3 as impatient_s3
