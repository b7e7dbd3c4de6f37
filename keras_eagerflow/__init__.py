"""eagerflow as a back end of Keras 3. Keras imports `keras_eagerflow.src`; nothing here is public.

KERAS_BACKEND=eagerflow KERAS_ALLOW_UNOFFICIAL_BACKEND=1 python script.py
"""
