"""The sampling settings that measurements use, so that figures from different tools can be compared."""

from specdec.options import RequestOptions

GREEDY: RequestOptions = {"temperature": 0}
TOP_K: RequestOptions = {"temperature": 0.7, "top_k": 40}
TOP_P: RequestOptions = {"temperature": 0.7, "top_p": 0.9}
SEEDED: RequestOptions = {**TOP_P, "seed": 0}
