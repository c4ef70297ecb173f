name: asha
